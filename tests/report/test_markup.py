import io

import matplotlib.image

from tda.report.plots import plot_accuracy_points
from tda.report.tables import Table

UNSAFE_TEXT = "<img src=x> | [a](b) $\\bad{$ _x_ \x1b[2J\nnext"


def test_table_escapes_user_text():
    lines = Table("Title", ["tree_depth", UNSAFE_TEXT], [["1", "2"]]).to_markdown().splitlines()
    assert len(lines) == 5
    assert lines[2] == r"| tree_depth | \<img src=x\> \| \[a\](b) \$\\bad{\$ \_x\_ \\x1b\[2J\\nnext |"


def test_plot_does_not_parse_user_text_as_math():
    image = matplotlib.image.imread(io.BytesIO(plot_accuracy_points({UNSAFE_TEXT: {UNSAFE_TEXT: (0.8, 0.7, 0.9)}})))
    assert image[..., :3].min() == 0
