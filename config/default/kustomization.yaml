# Build on this from an overlay that replaces the image: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - dlock.yaml
configurations:
  - image-fields.yaml
