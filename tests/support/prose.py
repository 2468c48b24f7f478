"""Sample texts of several content types, written for these tests."""

import random

HUMAN = (
    "We got to the allotment late, because Dad had lost the shed key again and wouldn't admit it. The beans were a "
    "write-off. Slugs, mostly, though I think next door's kid had been at them with a stick. Anyway we dug up what "
    'potatoes there were (nine!) and sat on the water butt eating cheese rolls while it drizzled. He said, "Your '
    "mother never liked it here,\" which is the most he's said about her since Easter, and then asked whether I'd "
    "remembered to pay the window cleaner. I hadn't. We drove back the long way, past the old brickworks."
)
MACHINE = (
    "Community gardens offer a wide range of benefits that extend far beyond the production of fresh vegetables. By "
    "bringing neighbors together around a shared goal, these vibrant spaces foster a strong sense of belonging and "
    "promote meaningful social connections. Additionally, they provide valuable opportunities for education, allowing "
    "individuals of all ages to learn about sustainability and healthy living. Furthermore, community gardens play a "
    "crucial role in enhancing biodiversity and improving overall well-being. In conclusion, investing in these "
    "initiatives is an essential step toward building more resilient, inclusive, and sustainable communities."
)
CODE = "".join(
    f"def scale_{n}(values, by={n}):\n    return [v * by for v in values if v != {n * 7}]\n" for n in range(9)
)
TABLE = "".join(f"| {1990 + n} | {n * 37 % 101}.{n} | {n * n * 13} | {n * 53 % 17} |\n" for n in range(30))
BOILERPLATE = "Please enable cookies to continue. " * 40

_GERMAN = (
    ("Am Morgen", "Nach dem Essen", "Im letzten Winter", "Trotz des Regens", "Kurz vor Mitternacht", "An jenem Tag"),
    ("brachte", "zeigte", "schenkte", "verkaufte", "schickte"),
    ("die Nachbarin", "mein Bruder", "der alte Lehrer", "unsere Tante", "ein junger Fahrer"),
    ("den Kindern", "seiner Freundin", "dem Besucher", "ihren Eltern", "der ganzen Klasse"),
    ("ein schweres Buch", "frisches Brot", "eine kleine Uhr", "zwei rote Äpfel", "das alte Fahrrad"),
)


def make_german_text(seed, shuffled=False):
    """Return four German sentences. With `shuffled`, the words of each sentence are in random order."""
    generator = random.Random(seed)
    sentences = [" ".join(map(generator.choice, _GERMAN)).split() for _ in range(4)]
    return " ".join(f"{' '.join(generator.sample(words, len(words)) if shuffled else words)}." for words in sentences)
