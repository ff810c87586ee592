apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../job]
patches:
  - path: no-claims.yaml
  - target: {kind: PersistentVolumeClaim}
    patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: any}
