from tda.encoder.ngram_extractor import WordSplitter


def test_word_window_spans_index_the_original_text():
    words = [f"word{index}" for index in range(70)]
    text = f"<p>{'  '.join(words)}</p>"
    windows, _ = WordSplitter(None, 32).split_texts([text, "", "two words"], max_windows=0)
    assert windows.offsets.tolist() == [0, 2, 2, 3]
    assert windows.tokens.tolist() == [32, 32, 4]
    spans = zip(windows.starts[:2], windows.ends[:2], strict=True)
    assert [text[start:end].split() for start, end in spans] == [words[:30], words[30:60]]
