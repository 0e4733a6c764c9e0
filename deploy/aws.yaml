# ray up deploy/aws.yaml. Replace each YOUR_ value; the machine image needs Docker and NVIDIA's container toolkit.
cluster_name: raysfda
auth_mode: token # `ray up` sends every node your token
max_workers: 8
provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: YOUR_AMI
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE} # may start nodes, and use the bucket
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: YOUR_AMI
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE} # may use the bucket
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
docker:
  image: YOUR_IMAGE
  container_name: raysfda
  run_options: ["--ulimit nofile=65536:65536"]
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # Jobs inherit RAYSFDA_RESOURCES. Keep max_nodes equal to max_workers.
  - >-
    RAYSFDA_RESOURCES='{gpus: 1, max_nodes: 8}'
    ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
