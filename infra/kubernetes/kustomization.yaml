# Install the nightly scan: kubectl apply --kustomize infra/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - accounts.yaml
  - cronjob.yaml
  - network-policy.yaml
configMapGenerator:
  - name: tda-nightly
    files:
      - rayjob.yaml
      - run-rayjob.sh
