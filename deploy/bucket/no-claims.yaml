apiVersion: batch/v1
kind: Job
metadata:
  name: tunecrate
spec:
  template:
    spec:
      # One micro-batch, one checkpoint, and its upload.
      terminationGracePeriodSeconds: 600
      containers:
        - name: tunecrate
          args: [sft, --recipe, gemma, --data, s3://YOUR_BUCKET/rows.jsonl, --output_dir, s3://YOUR_BUCKET/gemma]
          resources:
            # The base model, the data and the local copy of the run.
            requests: {ephemeral-storage: 200Gi}
      volumes:
        - {name: data, persistentVolumeClaim: null, emptyDir: {}}
        - {name: cache, persistentVolumeClaim: null, emptyDir: {}}
        - {name: outputs, persistentVolumeClaim: null, emptyDir: {}}
