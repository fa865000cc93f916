import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from privkernels.data import pairs
from privkernels.data.pairs import shards
from privkernels.data.pairs.batches import Loader

pytestmark = pytest.mark.usefixtures("scratch")
CAPTIONS = {f"{i}.png": [f"number {i}", f"café, {i}"] for i in range(6)}


def png(shade):
    Image.new("RGB", (9, 7), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


def members(names):
    texts = {f"{name[0]}.json": json.dumps({"captions": CAPTIONS[name]}).encode() for name in names}
    return {name: png(int(name[0])) for name in names} | texts


def contents(found):
    records = (found.get(row, 8) for row in range(len(found)))
    return [(pair.image and pair.image.getpixel((0, 0))[0], pair.captions) for pair in records]


@pytest.fixture
def listed(scratch):
    Path("images").mkdir()
    for name in CAPTIONS:
        Path("images", name).write_bytes(png(int(name[0])))
    return [(name, caption) for name, captions in CAPTIONS.items() for caption in captions]


def test_every_format_gives_the_same_records(listed):
    write_tar("all.tar.gz", members(CAPTIONS) | {"README.txt": b"hello", "._0.png": b""})
    for number in range(2):
        write_tar(f"part-{number:02}.tar", members(list(CAPTIONS)[number::2]))
    coco = {
        "images": [{"id": name[0], "file_name": name} for name in CAPTIONS],
        "annotations": [{"image_id": int(name[0]), "caption": text} for name, text in listed],
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("a.jsonl").write_text("\n".join(json.dumps({"image": n, "text": t}) for n, t in listed))
    rows = "".join(f'"{text}",images\\{name}\r\n' for name, text in reversed(listed))
    Path("a.csv").write_text(f"Captions of 2026\nCaption,File_Name\r\n{rows}", "utf-8-sig")
    Path("a.tsv").write_text(
        "image\tcaption\n" + "".join(f"{n}\t{t}\n" for n, t in listed), "utf-8"
    )
    expected = contents(pairs.read("all.tar.gz"))
    assert sorted(expected) == [(int(name[0]), sorted(texts)) for name, texts in CAPTIONS.items()]
    for source in ("part-{00..01}.tar", "part-*.tar", "coco.json", "a.jsonl", "a.csv", "a.tsv"):
        assert contents(pairs.read(source, workers=2)) == expected
    dataset = [(Image.open(io.BytesIO(png(int(name[0])))), text) for name, text in listed]
    assert sorted(contents(pairs.given(dataset, "data", 0))) == sorted(expected)


def test_a_copy_under_another_name_is_the_same_record():
    write_tar("a.tar", {"a.png": png(1), "a.txt": b"one", "b.png": png(1), "b.txt": b"two"})
    found = pairs.read("a.tar")
    assert contents(found) == [(1, ["one", "two"])]
    words = np.arange(20, dtype=np.uint64)
    assert set(Loader(found, 8, 0, True).load(np.zeros(20, int), words).captions) == {"one", "two"}


def test_the_index_is_kept_until_the_shard_changes(monkeypatch):
    write_tar("a.tar", members(CAPTIONS))
    before = pairs.read("a.tar").fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(shards._Shard, "_scan")
        assert pairs.read("a.tar").fingerprint() == before
    write_tar("a.tar", members(CAPTIONS) | {"0.json": b'{"caption": "other"}'})
    assert pairs.read("a.tar").fingerprint() != before


def test_unusable_images_stay_records(listed):
    Path("images/0.png").write_bytes(png(0)[:43])
    Path("images/1.png").unlink()
    Path("a.csv").write_text("image,caption\n0.png,a\n1.png,b\n2.png,\n3.png,d\n")
    found = pairs.read("a.csv")
    assert len(found) == 4
    assert sorted(name for name, _ in found.problems(True)) == ["0.png", "1.png", "2.png"]


def test_a_records_side_of_the_split_ignores_the_others():
    dataset = [(np.full((2, 2), shade, np.uint8), "a") for shade in range(200)]
    held = [
        set(dict(contents(pairs.given(d, "d", 0).hold_out(0.3, "a")[1])))
        for d in (dataset, dataset[:0:-1])
    ]
    assert 40 < len(held[0]) < 80
    assert held[0] ^ held[1] <= {0}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", "{}", "COCO"),
        ("a.json", "{", "not JSON"),
        ("a.jsonl", '{"image": "0.png"}\n[', "line 2"),
        ("a.csv", "a,b\n1,2", "file_name"),
        ("a.csv", "image,caption\nnone.png,a", "--images"),
        ("a.tar", "no archive", "not a tar"),
        ("a.npz", "", "no captioned images"),
    ],
)
def test_bad_files(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        pairs.read(name)


def test_a_cut_shard_is_refused():
    write_tar("a.tar", members(CAPTIONS))
    Path("a.tar").write_bytes(Path("a.tar").read_bytes()[:4096])
    with pytest.raises(ValueError, match="damaged"):
        pairs.read("a.tar")


def test_no_listed_image_picks_the_folder_for_the_others(listed):
    rows = [f"{name},{text.split(',')[0]}" for name, text in listed]
    Path("a.csv").write_text("\n".join(["image,caption", *rows]))
    Path("b.csv").write_text("\n".join(["image,caption", "stray.png,mine", ",no image", *rows]))
    Path("stray.png").write_bytes(png(99))
    added = [
        each for each in contents(pairs.read("b.csv")) if each not in contents(pairs.read("a.csv"))
    ]
    assert sorted(added, key=str) == [(99, ["mine"]), (None, ["no image"])]


def test_a_shards_keys_end_at_the_first_dot():
    write_tar(
        "a.tar",
        {
            "a.seg.png": png(9),
            "a.jpg": png(1),
            "a.en.txt": b"one",
            "b.x.png": png(2),
            "b.txt": b"two",
        },
    )
    assert sorted(contents(pairs.read("a.tar"))) == [(1, ["one"]), (2, ["two"])]
