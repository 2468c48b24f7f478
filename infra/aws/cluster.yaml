# An autoscaling Ray cluster on EC2 that starts with one head node: ray up infra/aws/cluster.yaml
cluster_name: tda
auth_mode: token
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/tda:0.1.0
  container_name: tda
  run_options: ["--ulimit nofile=65536:65536"]

# Each node sets its instance profile. By default Ray gives the head full S3 access and the workers none.
head_node_type: head
available_node_types:
  head:
    # The head runs the driver, but no encoders or CPU tasks.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: tda-head}
      # Replace with your group (docs/clusters.md). Without one, Ray creates a group that opens SSH to the internet.
      SecurityGroupIds: &groups [sg-0123456789abcdef0]
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 32, GPU: 1}
    # With this label, work that needs only cores never starts a node of this type.
    labels: {tda/gpu-node: "true"}
    docker:
      worker_run_options: ["--gpus all"]
    node_config:
      InstanceType: g6.8xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: tda-worker}
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: tda-worker}
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disk

# For a private registry, put `docker login` here. It runs on each host before the image is pulled.
initialization_commands: []

# The image contains all dependencies. Ray's default setup commands would replace its pinned versions.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The job server stays on loopback. Reach it through the tunnel that `ray dashboard` opens.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
