import polars as pl
import pytest

from tests.reporting.helpers import generate_report
from tests.simulate import inject_unparsed, simulate_predictions


@pytest.fixture(scope="session")
def markup_text():
    """Text that is markup in HTML, LaTeX, Markdown, Matplotlib, Jinja or a spreadsheet."""
    return r"=1+1 </script><img src=x onerror=alert(1)> $\bad^$ 50% & #1 _{{7*7}}_ | [x] *y* ~"


@pytest.fixture(scope="session")
def report_directory(markup_text, tmp_path_factory):
    """A report on a plain model, and on a marked one with `markup_text` in its name, dataset and texts."""
    directory = tmp_path_factory.mktemp("reported")
    plain_rows = [
        simulate_predictions(literal=-1.5, overlap_bias=1.0, intercept=2, model="plain", prompt=prompt)
        for prompt in ("cot", "qa-few")
    ]
    markup_rows = inject_unparsed(
        simulate_predictions(30, model=markup_text, dataset=f"[{markup_text}"), 0.2
    ).with_columns(premise=markup_text + pl.col("premise"), answer=pl.lit(markup_text), cut_off=True, lost_text=0.1)
    generate_report(pl.concat([*plain_rows, markup_rows], how="diagonal"), directory)
    return directory
