# An autoscaling GPU cluster on AWS. From the root of the clone: ray up cluster.yaml. See docs/guides/cluster.md.
cluster_name: metaphor
auth_mode: token
max_workers: 7
idle_timeout_minutes: 5
upscaling_speed: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false  # A stopped worker's disk would still be billed.

auth:
  ssh_user: ubuntu

head_node_type: head

# The sweep's `gpus:` must list the worker types below.
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # Ubuntu 24.04 with NVIDIA's drivers. To look it up for workers, the head needs ray_jobs/image-policy.json.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}

  # 1 × 24 GB: models of up to 9B in bfloat16.
  one_gpu:
    min_workers: 0
    max_workers: 4
    resources: {GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.4xlarge
      ImageId: *image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 250, VolumeType: gp3, Throughput: 500}}

  # 4 × 48 GB: models of up to 76B in bfloat16. The disk holds all of the paper's large models at once.
  four_gpus:
    min_workers: 0
    max_workers: 3
    resources: {GPU: 4, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 600, VolumeType: gp3, Iops: 4000, Throughput: 1000}}

# Only what installing needs.
file_mounts:
  ~/install/.python-version: .python-version
  ~/install/pyproject.toml: pyproject.toml
  ~/install/constraints.txt: constraints.txt
  ~/install/README.md: README.md
  ~/install/metaphor: metaphor
  ~/install/ray_jobs: ray_jobs

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv gcc
  # Ubuntu's own Python is too old. uv fetches the version in .python-version, with its headers.
  - python3 -m venv ~/uv && ~/uv/bin/pip install uv
  - cd ~/install && ~/uv/bin/uv venv --seed --allow-existing ~/venv
  - cd ~/install && ~/venv/bin/pip install --constraint constraints.txt ".[vllm,aws]"
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=$HOME/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9' >> ~/.bashrc
  # A worker that starts later can get a newer patch release of Python than the head, which Ray refuses by default.
  - grep -q MATCH_LEVEL ~/.bashrc || echo 'export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor' >> ~/.bashrc
head_setup_commands:
  - mkdir -p -m 700 ~/.config/metaphor
worker_setup_commands: []

# The dashboard listens on loopback: `ray dashboard cluster.yaml </dev/null &` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
