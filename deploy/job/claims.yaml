---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tunecrate-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tunecrate-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tunecrate-outputs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 200Gi
