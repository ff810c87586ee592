apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../job, service.yaml]
patches:
  - path: indexed.yaml
  # Every node writes to the one run folder.
  - target: {kind: PersistentVolumeClaim}
    patch: |-
      - {op: replace, path: /spec/accessModes, value: [ReadWriteMany]}
