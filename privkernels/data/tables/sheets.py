"""A program that prints a workbook's cells: `python sheets.py PATH BYTES [SHEET]`.

calamine allocates the whole rectangle around a sheet's values and a copy of a text for each cell
that has it, and it aborts if that fails. So it runs apart, within BYTES of memory. Each line is
JSON: an object that begins a sheet, or a list of a row's number and its cells.
"""

import datetime
import json
import sys

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum
from python_calamine import SheetVisibleEnum as Visibility


def _plain(cell: object) -> object:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return int(cell)
    if type(cell) is datetime.date:  # only a datetime that falls on midnight
        return f"{cell} 00:00:00"
    return cell.value if isinstance(cell, CellError) else cell


def main(path: str, memory: str, only: str = "") -> None:
    if sys.platform == "linux":
        import resource

        allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
        limit = int(memory) if allowed == resource.RLIM_INFINITY else min(int(memory), allowed)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold the records
    book = CalamineWorkbook.from_path(path)
    for about in book.sheets_metadata:
        if about.typ != SheetTypeEnum.WorkSheet:
            continue
        print(json.dumps({"name": about.name, "visible": about.visible == Visibility.Visible}))
        if only and about.name.casefold().split() != only.casefold().split():
            continue
        sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        for number, row in enumerate(rows):
            if row.count(None) < len(row):
                while row[-1] is None:
                    row.pop()
                print(json.dumps([number, *map(_plain, row)], default=str))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (CalamineError, OSError) as error:
        sys.exit(str(error))
