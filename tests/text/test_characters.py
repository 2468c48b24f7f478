from hypothesis import given
from hypothesis import strategies as st

from tda.text.characters import find_special_characters


@given(st.text(st.characters() | st.sampled_from("a ~`\n\x7f\ud83d\ude00")))
def test_special_characters_match_definition(text):
    assert find_special_characters(text) == {
        character for character in text if character == "`" or not " " <= character <= "~"
    }
