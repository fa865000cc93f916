"""Made-up support chats, whose answers follow from their questions but for the wording."""

import json
import random
from pathlib import Path
from typing import Any

ITEMS = (
    "kettle", "lamp", "router", "jacket", "printer", "blender", "monitor", "backpack", "camera",
    "heater", "keyboard", "mattress", "scooter", "speaker", "toaster", "watch",
)  # fmt: skip
NAMES = (
    "Ada", "Ben", "Chen", "Dana", "Eli", "Fatima", "Greg", "Hana", "Ivan", "Jo", "Kofi", "Lena",
    "Mia", "Noor", "Omar", "Pia", "Raj", "Sara", "Tom", "Uma", "Vic", "Wei", "Yara", "Zoe",
)  # fmt: skip
OPENINGS = ("Thanks, {name}.", "Sorry, {name}.", "Hello {name}.")
# Ways to ask, and ways to answer.
TOPICS = (
    (
        ("Where is my {item}?", "My {item} has not come.", "Is my {item} on its way?"),
        ("Your {item} ships within {days} days.", "I have asked the courier to trace your {item}."),
    ),
    (
        ("My {item} is broken.", "The {item} came damaged.", "My {item} stopped working."),
        ("We will replace the {item} for free.", "Please send us a photo of the {item}."),
    ),
    (
        ("Can I return the {item}?", "I want a refund for my {item}."),
        ("I have emailed you a return label.", "Your refund follows once the {item} is back."),
    ),
    (
        ("I paid twice for my {item}.", "The bill for my {item} is wrong."),
        ("I have reversed the extra charge.", "Billing will correct it within {days} days."),
    ),
    (
        ("Cancel my {item}, please.", "I no longer need the {item}."),
        ("The order for your {item} is cancelled.", "It is cancelled, and you owe nothing."),
    ),
    (
        ("I cannot log in.", "I forgot my password."),
        ("A reset link is in your inbox.", "I have unlocked your account."),
    ),
)


def chats(count: int, customers: int, seed: int) -> list[dict[str, Any]]:
    """Every customer has at least one."""
    draws, records = random.Random(seed), []
    names = draws.choices(NAMES, k=customers)
    for who in [*range(customers), *draws.choices(range(customers), k=count - customers)]:
        slots = {"name": names[who], "item": draws.choice(ITEMS), "days": draws.randint(2, 5)}
        question, answer = map(draws.choice, draws.choice(TOPICS))
        turns = {
            "user": f"{{name}} here. {question}",
            "assistant": f"{draws.choice(OPENINGS)} {answer}",
        }
        messages = [{"role": role, "content": text.format(**slots)} for role, text in turns.items()]
        records.append({"customer": f"C{who:04}", "messages": messages})
    draws.shuffle(records)
    return records


def write(path: Path, records: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
