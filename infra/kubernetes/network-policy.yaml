# Restricts connections to the pods of rayjob.yaml. KubeRay's own `networkPolicy` field is behind a feature gate.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tda-scan
spec:
  podSelector: &ray-pods
    matchLabels: {tda/cluster: tda-scan}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ray-pods
    # The job server, for the pod that submits the RayJob and for the operator that polls its status.
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: tda-scan}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {protocol: TCP, port: 8265}
