"""A real Slurm with two nodes on this machine, in network and host-name namespaces of its own."""

import os
import subprocess
import sys
import time

from tests.support.jobs import ROOT, Job

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
SelectType=select/cons_tres
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=2 RealMemory=8000
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=2 RealMemory=8000
PartitionName=all Nodes=node1,node2 Default=YES State=UP
"""
# Name look-ups fail while lo has only its own address.
START = """
hostname localhost; ip link set lo up; ip addr add 127.0.0.2/8 dev lo
slurmctld -D & slurmd -D -N node1 & slurmd -D -N node2 & echo up; wait
"""


class Slurm:
    def __init__(self, folder):
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        self._env = {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        self.daemons = Job(START, program=["unshare", "-n", "-u", "sh", "-ec"], env=self._env)
        self.daemons.wait_until(lambda: "up" in self.daemons.stdout)
        self.wait_until(lambda: self("sinfo", "-h", "-o", "%t %D") == "idle 2")

    def __call__(self, *command):
        inside = ["nsenter", "-t", str(self.daemons.process.pid), "-n", "-u", *map(str, command)]
        done = subprocess.run(inside, env=os.environ | self._env, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.daemons.stderr[-3000:]
        return done.stdout.strip()

    def submit(self, script, log, *arguments):
        return self("sbatch", "--parsable", "--nodes=2", "--gpus-per-node=0", f"--output={log}", script, *arguments)

    def field(self, job, name):
        return dict(item.split("=", 1) for item in self("scontrol", "-o", "show", "job", job).split() if "=" in item)[
            name
        ]

    def wait_until(self, condition, seconds=240):
        self.daemons.wait_until(lambda: condition() or time.sleep(0.3), seconds)
