#!/usr/bin/env bash
# Runs `actorlite run` under a real Slurm, with two nodes on one machine.
# It needs root, iproute2, and Debian's slurm-wlm and munge. The daemons live in namespaces of their
# own, with loopback only, and end with this script.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ "${1:-}" != inside ]; then
    exec unshare -npfu --mount-proc --kill-child "$root/tests/slurm.sh" inside
fi
ip link set lo up
ip link add dummy0 type veth peer name dummy1 # Slurm resolves no name without such an address
ip address add 10.9.0.1/24 dev dummy0
hostname localhost
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
export HOME=$work SLURM_CONF=$work/slurm.conf PATH=$root/.venv/bin:$PATH
printf '127.0.0.1 localhost node01 node02\n' >hosts
mount --bind hosts /etc/hosts

mungekey --create --keyfile munge.key
munged --force --key-file munge.key --socket "$work/munge" --pid-file "$work/munge.pid" \
    --log-file "$work/munge.log" --seed-file "$work/munge.seed"
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$work/munge
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd-%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
NodeName=node[01-02] NodeAddr=127.0.0.1,127.0.0.1 Port=17001-17002 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
mkdir state spool-node01 spool-node02
slurmctld
slurmd -N node01
slurmd -N node02

cat >job.py <<'PYTHON'
import os, sys, time
import actorlite as al

class Where:
    def node(self):
        return os.environ["SLURMD_NODENAME"]

with al.start():
    hosts = al.cluster().result().hosts
    actors = [al.options(host=host.name).spawn(Where).result() for host in hosts]
    print("actors on", *al.Group(actors).node().result(), flush=True)
    time.sleep(float(sys.argv[1]))
sys.exit(7)
PYTHON
cat >job.sbatch <<'BATCH'
#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1
srun actorlite run job.py "$1"
BATCH

code=0
timeout 120 sbatch --wait --output=ended.out job.sbatch 0 || code=$?
cat ended.out
grep -q "actors on node01 node02" ended.out
[ "$code" = 7 ]

job=$(sbatch --parsable --output=cancelled.out job.sbatch 600)
timeout 120 sh -c 'until grep -qs "actors on" cancelled.out; do sleep 0.2; done'
scancel "$job"
timeout 20 sh -c 'while pgrep -f "actor[l]ite|jo[b].py" >/dev/null; do sleep 0.2; done'
cat cancelled.out
if grep -q Traceback cancelled.out; then exit 1; fi
echo "Slurm: the job saw both nodes and returned its exit code, and scancel left no process."
