"""Short English texts in two styles, which the shipped detectors classify as prose."""

import random

_PHRASES = {
    "human": (
        ("Last Tuesday", "After lunch", "Just before dark", "Once it stopped raining", "That winter", "By then"),
        ("my brother", "old Mrs Hall", "the lad next door", "our aunt", "Dad", "a man from the council"),
        ("dropped", "hid", "lost", "mended", "painted", "found"),
        ("the shed key", "her good umbrella", "two deckchairs", "a rusty bike", "the kettle", "his left boot"),
        ("behind the pub", "in the lane", "near the brickworks", "on the stairs", "down by the canal"),
    ),
    "machine": (
        ("Additionally,", "Furthermore,", "In conclusion,", "Moreover,", "Ultimately,", "Importantly,"),
        ("community gardens", "digital platforms", "these initiatives", "modern libraries", "public parks"),
        ("foster", "promote", "enhance", "encourage", "strengthen", "support"),
        ("meaningful connections", "sustainable growth", "lifelong learning", "overall well-being", "innovation"),
        ("for people of all ages", "in a changing world", "across diverse communities", "in many important ways"),
    ),
}


def generate_text(index, label):
    rng = random.Random(f"{label}{index}")
    return " ".join(f"{' '.join(map(rng.choice, _PHRASES[label]))}." for _ in range(4))


def generate_rows(indices):
    """Return one labelled row per index. Odd indices are machine texts."""
    labelled = ((index, "machine" if index % 2 else "human") for index in indices)
    return [{"id": str(index), "text": generate_text(index, label), "label": label} for index, label in labelled]
