"""Summarises documents, and scores the summaries with ROUGE (F1, stemmed)."""

from __future__ import annotations

import sys

from rouge_score.rouge_scorer import RougeScorer

from hf_cb.data import job_parser, mean_metric, read_rows, run_job

SCORER = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)


def rouge(summary: str, reference: str) -> dict[str, float]:
    return {kind: score.fmeasure for kind, score in SCORER.score(reference, summary).items()}


def main() -> None:
    parser = job_parser(__doc__, data="EdinburghNLP/xsum", max_new_tokens=64)
    parser.add_argument("--document-column", default="document", help="the text to summarise")
    parser.add_argument("--summary-column", default="summary", help="the reference")
    parser.add_argument(
        "--max-characters", type=int, default=8000, help="longer documents are cut here"
    )
    arguments = parser.parse_args()
    document, summary = arguments.document_column, arguments.summary_column
    # XSum has a few rows with a summary and no document.
    rows = read_rows(
        arguments.data,
        [summary],
        optional=[document],
        config=arguments.config,
        split=arguments.split,
        limit=arguments.limit,
    )
    usable = [row for row in rows if row[document].strip()]
    if not usable:
        raise ValueError(f"no row has text in a column {document!r}; pass --document-column")
    prompts = [
        f"Summarise this in one sentence.\n\n{row[document][: arguments.max_characters]}"
        for row in usable
    ]
    if results := run_job(arguments, prompts):
        scores = mean_metric(rouge).compute(
            predictions=[result["completion"] for result in results],
            references=[row[summary] for row in usable],
        )
        print(
            ", ".join(f"{kind} {score:.3f}" for kind, score in scores.items()),
            f"on {len(usable)} documents",
        )
        if len(usable) < len(rows):
            print(f"{len(rows) - len(usable)} rows had no document and were left out")


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(f"error: {error}")
