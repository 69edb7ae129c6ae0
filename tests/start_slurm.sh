#!/usr/bin/env bash
# Runs a command beside a private one-node Slurm on loopback, and takes that Slurm down afterwards.
# As root, with Debian's slurm-wlm and munge:  tests/start_slurm.sh python -m pytest -m slurm
set -euo pipefail
dir=$(mktemp -d)
chmod 755 "$dir"
trap 'scancel --me 2>/dev/null; kill $(jobs -p) 2>/dev/null; wait; rm -rf "$dir"' EXIT
mkdir "$dir/state" "$dir/spool"
export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=plainrl
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$dir/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
ReturnToService=2
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=node Default=YES PriorityTier=1
PartitionName=high Nodes=node PriorityTier=2
CONF
mungekey --create --keyfile "$dir/munge.key"
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" --pid-file "$dir/munge.pid" \
  --seed-file "$dir/munge.seed" >"$dir/log" 2>&1 &
for _ in $(seq 50); do [[ -S $dir/munge.socket ]] || sleep 0.1; done
slurmctld -D >>"$dir/log" 2>&1 &
slurmd -D -N node >>"$dir/log" 2>&1 &
for _ in $(seq 30); do
  if [[ $(sinfo --noheader --partition low --format %t 2>/dev/null) == idle ]]; then
    "$@"
    exit
  fi
  sleep 1
done
cat "$dir/log"
exit 1
