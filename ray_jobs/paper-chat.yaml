# The whole paper at its own temperature, with every model through its chat template, and the default parser.
models: [llama-3-8b, llama-3.3-70b, mistral-7b, qwen2.5-7b, qwen2.5-72b, gemma-3-4b, gemma-3-27b]
datasets: [paper]
variants: [met, lit, lit-mistral]
engine: vllm
dtype: bfloat16
format: chat
temperature: 0.3  # The paper samples. Without this line, decoding is greedy.
out: outputs/paper-chat

# The worker types of cluster.yaml. On any other cluster, edit them or pass --fixed-cluster.
gpus:
  - {accelerator_type: A10G, memory_gb: 24, per_node: 1}
  - {accelerator_type: L40S, memory_gb: 48, per_node: 4}
