"""Paths of the derived files, relative to the run directory."""

MANIFEST = "run.json"
INSTANCES = "instances.parquet"
PREDICTIONS = "predictions.parquet"
AUDIT = "audit.parquet"
REPORT = "report.html"
HUB_CARD = "README.md"


def get_paraphrases_path(variant: str) -> str:
    return f"paraphrases/{variant}.parquet"


def get_rewrites_path(variant: str) -> str:
    return f"rewrites/{variant}.parquet"
