"""A stand-in for the srun of Slurm 23.11 and later, on nodes that confine devices with cgroups.

It prints each task's variables as a line of JSON. GIVEN holds the GPUs that the task can reach.
"""

import json
import os
import re
import sys

job = os.environ
nodes, gpus = int(job["SLURM_JOB_NUM_NODES"]), int(job["SLURM_GPUS_ON_NODE"])
tasks_per_gpu = int(job.get("SLURM_NTASKS_PER_GPU", 0))
tasks = tasks_per_gpu * gpus or int(job.get("SLURM_NTASKS", nodes)) // nodes

binding = job.get("SLURM_TRES_BIND", f"gres/gpu:single:{tasks_per_gpu}" if tasks_per_gpu else "")
for word in sys.argv:
    if word.startswith("--gpu-bind="):
        binding = f"gres/gpu:{word.partition('=')[2]}"

for node in range(nodes):
    for task in range(tasks):
        given = list(range(gpus))
        if match := re.search(r"per_task:(\d+)", binding):
            given = given[task * int(match[1]) :][: int(match[1])]
        elif match := re.search(r"single:(\d+)", binding):
            given = [task // int(match[1])]
        variables = {
            "GIVEN": given,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(given)))),
            "SLURM_NTASKS": nodes * tasks,
            "SLURM_PROCID": node * tasks + task,
            "SLURM_LOCALID": task,
            "SLURM_NODEID": node,
            "SLURM_STEP_NODELIST": f"node[1-{nodes}]",
            "SLURM_STEP_TASKS_PER_NODE": f"{tasks}(x{nodes})" if nodes > 1 else tasks,
        }
        if binding:
            variables["SLURMD_TRES_BIND"] = binding
        print(json.dumps(variables))
