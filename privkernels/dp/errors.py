from ..troubleshooting import pointer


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
