# One scan on a dedicated cluster. Requires KubeRay 1.7, accounts.yaml and network-policy.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  # The name acts as a lock: Kubernetes allows only one RayJob with a given name.
  name: tda-scan
spec:
  entrypoint: >-
    python /opt/tda/jobs/scan.py s3://example-bucket/dumps/
    --out s3://example-bucket/scans/nightly
    --gpus 1:4 --gpu-wait 1200
  # KubeRay would retry an alert like any failure, so run-rayjob.sh handles retries.
  backoffLimit: 0
  activeDeadlineSeconds: 72000
  # Without this, a cluster that cannot get nodes or its image would wait for the whole deadline.
  preRunningDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        # The head runs the driver, but no encoders or CPU tasks.
        num-cpus: "0"
      template:
        metadata: &metadata
          labels: {tda/cluster: tda-scan}
        spec:
          serviceAccountName: tda
          restartPolicy: Never
          containers:
            - name: head
              image: &image registry.example.com/tda:0.1.0
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        # With this label, work that needs only cores never starts a pod of this group.
        labels: {tda/gpu-node: "true"}
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            serviceAccountName: tda
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "30", memory: 96Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "30", memory: 96Gi, nvidia.com/gpu: "1"}
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            serviceAccountName: tda
            restartPolicy: Never
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "15", memory: 24Gi}
                  limits: {cpu: "15", memory: 24Gi}
