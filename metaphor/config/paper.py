"""Constants of the paper's experiment."""

PAPER_MODELS = {
    "llama-3-8b": "meta-llama/Meta-Llama-3-8B-Instruct",
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.2",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B-Instruct",
    "qwen2.5-72b": "Qwen/Qwen2.5-72B-Instruct",
    "gemma-3-4b": "google/gemma-3-4b-it",
    "gemma-3-27b": "google/gemma-3-27b-it",
}

# The authors ran these models without a chat template.
RAW_FORMAT_MODELS = ("llama-3-8b", "mistral-7b")

PAPER_DATASETS = ("meta4xnli", "fig-qa", "figurative-nli", "flute", "impli")

# Table 2 shows these prompts, and the paper's analysis uses the last.
MAIN_PROMPTS = ("qa-few", "cot")

PAPER_TEMPERATURE = 0.3
