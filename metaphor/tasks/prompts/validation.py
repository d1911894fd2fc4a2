"""Check that a prompt is compatible with a model's settings, before any model loads."""

from metaphor.errors import UserError
from metaphor.models.definitions import Model, Prompt
from metaphor.tasks.prompts.explanations import is_explanation_prompt

_MIN_EXPLANATION_TOKENS = 32


def validate_prompt(model_name: str, model: Model, prompt_name: str, prompt: Prompt) -> None:
    """Raise `UserError` if `model` cannot produce a usable response to `prompt`."""
    if model.is_classifier:
        return
    if prompt.connective is not None:
        if not model.can_score:
            raise UserError(
                f"{model_name} cannot run the prompt {prompt_name}: its API does not return the log probability of a "
                "given text. Choose another prompt, or a local model."
            )
    elif model.uses_likelihood:
        _validate_likelihood_scoring(model_name, model, prompt_name, prompt)
    else:
        _validate_max_tokens(model_name, model, prompt_name, prompt)


def _validate_likelihood_scoring(model_name: str, model: Model, prompt_name: str, prompt: Prompt) -> None:
    if is_explanation_prompt(prompt):
        raise UserError(
            f"The prompt {prompt_name} requests an explanation, but {model_name} generates no text with "
            "scoring=likelihood. Use --scoring generate for that prompt."
        )
    if model.thinks:
        raise UserError(
            f"{model_name} generates reasoning before its answer, so scoring=likelihood has no label to score after "
            f"the prompt {prompt_name}. Use --scoring generate, or disable thinking in `template_options`."
        )


def _validate_max_tokens(model_name: str, model: Model, prompt_name: str, prompt: Prompt) -> None:
    max_tokens = prompt.get_max_tokens(model)
    if max_tokens < _MIN_EXPLANATION_TOKENS and is_explanation_prompt(prompt):
        raise UserError(
            f"The prompt {prompt_name} requests an explanation, but the responses of {model_name} would be truncated "
            f"at max_tokens={max_tokens}. Set `max_tokens: 256` in the prompt."
        )
    if model.is_local and max_tokens >= model.config.context_length:
        raise UserError(
            f"The prompt {prompt_name} has max_tokens={max_tokens}, which must be less than "
            f"context_length={model.config.context_length} of {model_name}."
        )
