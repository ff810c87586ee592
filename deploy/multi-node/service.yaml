apiVersion: v1
kind: Service
metadata:
  name: tunecrate
spec:
  clusterIP: None
  # The other nodes must find node 0 while it is still starting.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tunecrate
  ports:
    - {name: rendezvous, port: 29500}
