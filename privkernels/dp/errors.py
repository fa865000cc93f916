class PrivacyError(ValueError):
    """Going on would void the guarantee. The message names the cause and the remedy."""
