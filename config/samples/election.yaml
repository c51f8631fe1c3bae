# One ready pod with the label app=web gets the label held.dlock.dev/web, and this Service's traffic.
apiVersion: dlock.dev/v1alpha1
kind: DistributedLock
metadata:
  name: web
spec:
  podSelector:
    matchLabels: {app: web}
---
apiVersion: v1
kind: Service
metadata:
  name: web-leader
spec:
  selector:
    app: web
    held.dlock.dev/web: "true"
  ports:
    - port: 80
