apiVersion: batch/v1
kind: Job
metadata:
  name: tunecrate
spec:
  completionMode: Indexed
  # Keep these two equal to --nnodes.
  completions: 2
  parallelism: 2
  # A node that vanishes without warning costs each of the others one failure.
  backoffLimit: 12
  template:
    spec:
      subdomain: tunecrate
      containers:
        - name: tunecrate
          args: [sft, --recipe, gemma, --nnodes, "2"]
          env:
            - {name: MASTER_ADDR, value: tunecrate-0.tunecrate}
            - {name: MASTER_PORT, value: "29500"}
