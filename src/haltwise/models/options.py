"""The options of a reranker and of zero-shot classification. They import no PyTorch, for a quick --help."""

from pydantic import ConfigDict, field_validator

from haltwise.utils.config import Settings, omitted

TOP_K = 10
HYPOTHESIS = "This example is {}."  # transformers' own


class CandidateOptions(Settings):
    """What a model ranks."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # they are the flags' help

    top_k: int | None = omitted(None, ge=1, le=1000)
    """For a reranker, how many of a query's best documents matter. Default: 10."""
    candidate_labels: tuple[str, ...] = omitted(())
    """Use an NLI model for zero-shot classification into these labels."""
    hypothesis_template: str | None = omitted(None)
    """The sentence that each label is put in. Default: "This example is {}."."""

    @field_validator("candidate_labels", mode="before")
    @classmethod
    def _are_labels(cls, labels: object) -> object:
        """As in transformers, one text lists them with commas."""
        listed = [labels] if isinstance(labels, str) else labels
        if not isinstance(listed, list | tuple):
            return labels
        if len(listed) == 1 and isinstance(listed[0], str):
            listed = [each.strip() for each in listed[0].split(",") if each.strip()]
        if len(listed) == 1 or len(set(map(str, listed))) < len(listed):
            raise ValueError(f"give at least two labels, all different, not {listed!r:.80}")
        return listed

    @field_validator("hypothesis_template")
    @classmethod
    def _has_a_place(cls, template: str | None) -> str | None:
        if template is not None and (
            template.count("{}") != 1 or set(template.replace("{}", "")) & set("{}")
        ):
            raise ValueError("it must have {} where the label goes, and no other braces")
        return template
