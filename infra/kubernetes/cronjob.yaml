# KubeRay's RayCronJob has no concurrency policy, so a plain CronJob starts the RayJob and waits for it.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tda-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      # run-rayjob.sh handles retries, and does not retry a usage error (2) or an alert (3).
      backoffLimit: 0
      # An evicted pod is replaced, and the new one waits for the scan that is running.
      podFailurePolicy:
        rules:
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
      template:
        spec:
          serviceAccountName: tda-schedule
          restartPolicy: Never
          containers:
            - name: run-rayjob
              image: registry.example.com/tda:0.1.0
              command: [bash, /etc/tda/run-rayjob.sh, /etc/tda/rayjob.yaml]
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
              volumeMounts:
                - {name: files, mountPath: /etc/tda, readOnly: true}
          volumes:
            - name: files
              configMap:
                name: tda-nightly
