import base64
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tda.text.cleanup import CleanText
from tda.text.content import language
from tda.text.content.detection import detect_content_types
from tda.text.content.language_model import get_model
from tda.text.content_type_names import describe_content_type

ENGLISH = (
    "The ferry was late again, so we waited in the small cafe by the harbour and watched the rain. "
    "My brother told a long story about the winter when the lake froze, and nobody believed a word of it."
)
GERMAN = (
    "Die Fähre hatte wieder Verspätung, also warteten wir in dem kleinen Café am Hafen und sahen dem Regen zu. "
    "Mein Bruder erzählte eine lange Geschichte über den Winter, in dem der See zufror."
)
LANGUAGES = {
    "en": ENGLISH,
    "de": GERMAN,
    "fr": "Le bateau était encore en retard ; nous avons donc attendu dans le petit café du port, sous la pluie !",
    "ru": "Паром снова опоздал, поэтому мы ждали в маленьком кафе у причала и смотрели, как идёт дождь.",  # noqa: RUF001
    "el": "Το πλοίο άργησε πάλι, έτσι περιμέναμε στο μικρό καφενείο του λιμανιού και κοιτούσαμε τη βροχή.",  # noqa: RUF001
    "zh": "渡轮又晚点了, 我们只好在港口旁边的小咖啡馆里等了 45 分钟, 看着窗外的雨。哥哥讲了一个很长的故事。",
    "ja": "フェリーがまた遅れたので、私たちは港の小さな喫茶店で雨を眺めながら待ちました。",
    "th": "เรือข้ามฟากมาช้าอีกแล้ว เราจึงนั่งรออยู่ในร้านกาแฟเล็กๆ ข้างท่าเรือและมองดูฝนตก",
    "ar": "تأخرت السفينة مرة أخرى، فانتظرنا في المقهى الصغير قرب الميناء ونحن ننظر إلى المطر.",
    "he": "המעבורת שוב איחרה, ולכן חיכינו בבית הקפה הקטן ליד הנמל והסתכלנו על הגשם.",
    "hi": "नाव फिर से देर से आई, इसलिए हम बंदरगाह के पास एक छोटी दुकान में बैठकर बारिश देखते रहे।",
}
UNUSUAL_ENGLISH = {
    "formulas": r"We show that every graph with $n$ vertices and girth $g \geq 5$ has a cover of size $O(n^{2/3})$. "
    r"The bound is tight when $g = 5$, and the proof gives an algorithm that runs in time $O(n \log n)$ on any input.",
    "symptoms": "Signs of the illness may include: - Fever - Dry cough - Pain in the joints - Loss of appetite - Rash "
    "on the arms or legs. Adults can take 200 mg every 6 hours, but should see a doctor if it lasts for 3 days.",
    "slang": "omg ngl that gig was sooo good lol we got there late n missed the first band but idc tbh u shoulda come",
    "learner": "In my contry many peoples is thinking studing abrod are more better becuse can got good job and "
    "lerning new langage but my opinon family very importent so i not agree this",
    "markdown": "## Getting started\n**First**, read [the guide](https://example.com/docs/a_b?page=2&x=1) and then "
    "water the seeds.\n1. **Light:** put the tray near a window.\n2. **Warmth:** keep the room at about 20 degrees.",
    "loop": ENGLISH + " I do not know what he was going to do." * 12,
    "emphasis": "The _old_ ferry was _very_ late, so we _waited_ in the _small_ cafe and _watched_ the _rain_.",
    "recipe": "Preheat oven. Whisk two eggs, sugar, melted butter. Fold in flour gently. Pour batter in a greased tin. "
    "Bake until golden. Cool slightly, dust generously, serve warm.",
    "poem": "Grey gulls wheeling, cold tide turning,\nSalt wind stinging, far lamps burning.\nNight falls slowly.",
    "names": "**Title:** *Xharuun* **Hero:** Ysolde Vaelthorne, exiled queen. Kaelith Oru'zan guards Zhul Maraketh.",
    "capitals": ENGLISH.upper(),
}

_random = random.Random(0)
_TOWNS = ["Lyon", "Porto", "Leeds", "Graz", "Turku", "Ghent", "Split", "Bergen", "Cork", "Malaga", "Basel", "Riga"]
_ROWS = [(town, str(_random.randrange(9999)), f"{_random.random() * 90:.2f}") for town in _TOWNS]
_TIMES = [f"2021-03-04 10:{minute}:{_random.randrange(10, 60)}" for minute in range(10, 60)]
_EVENTS = ["the server closed a connection", "started a job for the queue", "could not find the file", "cache is full"]
NOT_PROSE = {
    "code": [
        'def mean(values):\n    """Return the mean of the values."""\n    total = sum(values)\n'
        "    if not values:\n        raise ValueError(values)\n    return total / len(values)",
        "for (let i = 0; i < rows.length; i++) { if (rows[i].done) { count += 1; } } console.log(count);",
        '<pre><code>const menu = document.querySelector("#menu"); menu.items = load(0); menu.show();</code></pre>',
        json.dumps([{"town": town, "visitors": count} for town, count, _ in _ROWS]),
        'set -eu\nfor name in "$SOURCE"/*.txt; do\n  grep -v old "$name" | sort -u > "$TARGET/$name"\ndone',
        r"\documentclass{article} \usepackage{amsmath} \begin{document} \section{Results} \label{sec:results} "
        r"We have \begin{equation} a_n = \frac{1}{n} \end{equation} \end{document}",
        "\n".join(f"{time} INFO {event}" for time, event in zip(_TIMES, _EVENTS * 2, strict=False)),
        base64.encodebytes(_random.randbytes(300)).decode(),
        _random.randbytes(200).hex(" "),
    ],
    "table": [
        *("\n".join(separator.join(row) for row in _ROWS) for separator in (",", "\t", " | ")),
        " ".join(str(_random.randrange(10, 99)) for _ in range(100)),
        "Home\nAbout Us\nOur Team\nShop\nGift Cards\nNew Arrivals\nDelivery\nReturns\nMy Account\nSign In\nHelp\n"
        "Privacy Policy\nCareers\nPress\nContact Us\nSite Map",
        "cheap flights, hotel deals, city breaks, beach holidays, car hire, travel insurance, family trips, "
        "last minute offers, airport parking, weekend tours, river cruises",
    ],
    "repetition": [
        "Click here to accept our cookies.\n" * 30,
        "".join(f"Page {number} could not be loaded. " for number in range(30)),
        "\n".join(_TIMES),
    ],
    "unknown": [
        "",
        "?!",
        " ".join("".join(_random.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(60)),
        " ".join(chr(0x1F600 + number) for number in range(60)),
    ],
}
LANGUAGE_CODES = """
    ace af am ar as az ba bcl be bg bn br bs ca cs cy da de dz el en eo es et eu fa fi fo fr fuv fy ga gd gl gn gu guw
    ha he hi hr ht hu hy id ig is it ja jv ka kab kik kk km kn ko ku ky la lb lg ln lo lt lv mg mk ml mn mr ms mt my
    ne nl nn no nso oc om or pa pl ps pt qu ro ru rw sa se si sk sl sn so sq sr st sv sw ta te tg th tk tl tr tt ug uk
    ur uz vi vo xh yo zh zu
"""
# Detectors and outputs store these names.
CONTENT_TYPES = {*NOT_PROSE, *LANGUAGE_CODES.split()}


def detect_content_type(passages):
    return detect_content_types([passages])[0]


def classify_texts(*texts):
    return detect_content_type([CleanText(text).text for text in texts])


@pytest.mark.parametrize("code", LANGUAGES)
def test_prose_is_classified_by_language(code):
    assert classify_texts(LANGUAGES[code]) == code


@pytest.mark.parametrize("name", UNUSUAL_ENGLISH)
def test_unusual_prose_is_classified_as_english(name):
    assert classify_texts(UNUSUAL_ENGLISH[name]) == "en"


@pytest.mark.parametrize(
    ("expected", "text"),
    [pytest.param(name, text, id=f"{name}-{n}") for name, texts in NOT_PROSE.items() for n, text in enumerate(texts)],
)
def test_non_prose_is_classified_by_content_type(expected, text):
    assert classify_texts(text) == expected


def test_content_types_do_not_depend_on_the_batch(monkeypatch):
    expected = {text: code for code, text in LANGUAGES.items()} | {"": "unknown"}
    expected |= {text: name for name, texts in NOT_PROSE.items() for text in texts}
    monkeypatch.setattr("tda.text.content.detection._BATCH_DOCUMENTS", 16)
    texts = sorted(expected, key=len)
    assert detect_content_types([CleanText(text).text] for text in texts) == [expected[text] for text in texts]


def test_evenly_mixed_languages_are_unknown():
    assert classify_texts(ENGLISH, GERMAN) == classify_texts(GERMAN, ENGLISH) == "unknown"


def test_foreign_quotation_does_not_change_language():
    assert classify_texts(ENGLISH + ' The sign said "Heute leider geschlossen".') == "en"


def test_homoglyphs_do_not_change_language():
    assert classify_texts(ENGLISH.replace("e", "\u0435").replace("o", "\u03bf").replace(" ", "\u200b\n")) == "en"


def test_long_document_is_classified_from_evenly_spaced_passages():
    accessed_indices = []

    class Passages(list):
        def __getitem__(self, index):
            accessed_indices.append(index)
            return super().__getitem__(index)

    assert (
        detect_content_type(Passages([ENGLISH] * 100 + [NOT_PROSE["table"][0][:90].replace("\n", " ")] * 4900)) != "en"
    )
    assert len(accessed_indices) <= 8
    assert max(accessed_indices) > 4000


def test_no_passages_are_unknown():
    assert detect_content_type([]) == "unknown"


def test_noncharacters_do_not_change_language():
    ends = [plane << 16 | low for plane in range(17) for low in (0xFFFE, 0xFFFF)]
    assert {classify_texts(ENGLISH + chr(code_point)) for code_point in [*range(0xFDD0, 0xFDF0), *ends]} == {"en"}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.text(st.characters(), max_size=200), max_size=4))
def test_any_text_has_a_valid_content_type(texts):
    assert classify_texts(*texts) in CONTENT_TYPES


def test_language_model_has_exactly_the_known_codes():
    codes = {language._LABEL_CODES.get(label, label) for label in get_model().labels}
    assert codes == {"unknown", *LANGUAGE_CODES.split()}


def test_classification_is_thread_safe():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classify_texts, [*LANGUAGES.values()] * 20)) == [*LANGUAGES] * 20


def test_content_types_have_descriptions():
    assert describe_content_type("de") == "German text"
    assert describe_content_type("table") == "a table or list of values"
    assert describe_content_type("haw") == 'text in the language "haw"'


@pytest.mark.parametrize(("text", "expected"), [(ENGLISH, "en []"), (GERMAN, "de ['py3langid']")])
def test_classification_imports_no_torch_and_no_model_for_english(text, expected):
    script = (
        "import sys; from tda.text.content.detection import detect_content_types; "
        "print(*detect_content_types([sys.argv[1:]]), sorted({'py3langid', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, text], text=True).strip() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("渡輪又遲到了, 我哋喺碼頭隔籬嘅咖啡店等咗好耐, 睇住出面落雨。阿哥講咗個好長嘅故仔。", "zh"),
        ("المعدية اتأخرت تاني، فقعدنا نستنى في القهوة الصغيرة اللي جنب المينا وكنا عايزين نروح بدري.", "ar"),
        ("Di ferry don late again, so we dey wait for small shop wey dey near di water, and rain dey fall.", "en"),
    ],
)
def test_a_regional_variant_gets_the_code_of_the_standard_language(text, expected):
    assert classify_texts(text) == expected


def test_english_titles_in_chinese_text_do_not_change_language():
    assert classify_texts(*[LANGUAGES["zh"] + " the Lord of the Rings " + LANGUAGES["zh"][::-1]] * 2) == "zh"


def test_sentences_with_no_space_between_them_are_not_code():
    text = (
        "Last year we moved to a new town.it has a small river and two bridges.my sister did not like the school "
        "at first.she was sad for some weeks.then she found a friend who plays chess.now they meet every day."
    )
    assert detect_content_type([text]) == "en"
