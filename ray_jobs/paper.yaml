# The whole paper as its authors ran it: their parser, and raw text for Llama-3-8B and Mistral.
models:
  - {model: llama-3-8b, format: raw}
  - llama-3.3-70b
  - {model: mistral-7b, format: raw}
  - qwen2.5-7b
  - qwen2.5-72b
  - gemma-3-4b
  - gemma-3-27b
datasets: [paper]
variants: [met, lit, lit-mistral]
engine: vllm
dtype: bfloat16
format: chat
parser: authors
temperature: 0.3  # The paper samples. Without this line, decoding is greedy.
out: outputs/paper

# The worker types of cluster.yaml. On any other cluster, edit them or pass --fixed-cluster.
gpus:
  - {accelerator_type: A10G, memory_gb: 24, per_node: 1}
  - {accelerator_type: L40S, memory_gb: 48, per_node: 4}
