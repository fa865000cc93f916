"""Leads from a refusal to its section of docs/troubleshooting.md. This imports no torch."""

import traceback

PAGE = "docs/troubleshooting.md"
# For the errors that name no section themselves, by the module that raised them.
SECTIONS = {
    "data": "data", "training.preparation": "data", "training.written": "data", "tasks": "data",
    "models": "loading-a-model", "ops._native": "installation", "ops._dispatch": "installation",
    "training.run": "run-folders", "training.checkpoints": "run-folders",
    "training.trust": "loading-a-model", "training.finished": "run-folders",
    "runtime.storage": "run-folders",
    "runtime.ranks": "several-ranks", "training.trainer": "poor-accuracy",
}  # fmt: skip


def pointer(section: str) -> str:
    return f"(See {PAGE}#{section})"


def pointer_for(error: BaseException) -> str:
    """Nothing, if its message has one."""
    if PAGE in str(error):
        return ""
    if "pip install" in str(error):
        return pointer("installation")
    names = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    own = [name.removeprefix("privkernels.") for name in names if name.startswith("privkernels.")]
    found = (section for start, section in SECTIONS.items() if own and own[-1].startswith(start))
    return pointer(next(found, "settings"))
