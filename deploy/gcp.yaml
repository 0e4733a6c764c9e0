# ray up deploy/gcp.yaml. Replace each YOUR_ value; the machine image needs Docker and NVIDIA's container toolkit.
cluster_name: raysfda
auth_mode: token # `ray up` sends every node your token
max_workers: 8
provider: {type: gcp, region: us-west1, availability_zone: us-west1-a, project_id: YOUR_PROJECT}
auth: {ssh_user: ubuntu}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disk
        - {boot: true, autoDelete: true, type: PERSISTENT, initializeParams: {diskSizeGb: 200, sourceImage: YOUR_DISK_IMAGE}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: g2-standard-4 # comes with one L4
      disks: *disk
      scheduling: {preemptible: true, onHostMaintenance: TERMINATE}
      serviceAccounts: # may use the bucket
        - {email: YOUR_SERVICE_ACCOUNT, scopes: ["https://www.googleapis.com/auth/cloud-platform"]}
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
