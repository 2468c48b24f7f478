# Ray's pods get their S3 credentials through this account. The annotation is EKS's way to give it a role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tda
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/tda-worker
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tda-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tda-schedule
rules:
  # Kubernetes cannot limit `create` by name.
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [tda-scan]
    verbs: [get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tda-schedule
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tda-schedule
subjects:
  - kind: ServiceAccount
    name: tda-schedule
