# The webhook injects the operator's own image, so `images` must reach DLOCK_INJECT_IMAGE too.
images:
  - kind: Deployment
    path: spec/template/spec/containers[]/env[]/value
