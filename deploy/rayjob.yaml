# Needs KubeRay 1.6 or newer. Replace each YOUR_ value, and create the secret that docs/clusters.md describes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raysfda
spec:
  entrypoint: >-
    python /opt/raysfda/entrypoints/tune_conmix.py
    --source-model s3://YOUR_BUCKET/source-model
    --target s3://YOUR_BUCKET/new-images
    --out s3://YOUR_BUCKET/runs/first
  backoffLimit: 3 # a new attempt resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head decodes images and runs the driver; trials go to the workers
      template:
        spec:
          containers:
            - name: ray-head
              image: YOUR_IMAGE
              env: # Keep max_nodes equal to maxReplicas.
                - {name: RAYSFDA_RESOURCES, value: "{gpus: 1, max_nodes: 8}"}
              envFrom:
                - secretRef: {name: raysfda}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_IMAGE
                envFrom:
                  - secretRef: {name: raysfda}
                resources:
                  requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
