PRIVATE_STEP = "Put that code in a function for pk.PrivateStep, which can call it again."
TRUST_LOOP = (
    "If you are sure that each per-example loss depends on that example alone, you can pass "
    "trust_loop=True, which the privacy statement records."
)


class PrivacyError(ValueError):
    """Continuing would break the privacy guarantee. The message gives the cause and the remedy."""
