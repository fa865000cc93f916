from ..troubleshooting import pointer

PRIVATE_STEP = "Put that code in a function for pk.PrivateStep, which can call it again."
TRUST_LOOP = (
    "If you are sure that each per-example loss depends on that example alone, you can pass "
    "trust_loop=True, which the privacy statement records."
)


class PrivacyError(ValueError):
    """Going on would void the guarantee.

    The message names the cause, the remedy, and a section of the troubleshooting page.

    Args:
        *args: As for any exception. The first is the reason.
        section: That section's anchor.
    """

    section = "unsupported-models"

    def __init__(self, *args: object, section: str | None = None) -> None:
        super().__init__(*args)
        self.section = section or self.section

    def __str__(self) -> str:
        return f"{super().__str__()} {pointer(self.section)}"
