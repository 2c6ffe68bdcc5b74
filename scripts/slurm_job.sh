#!/bin/bash
#SBATCH --ntasks=16 --cpus-per-task=2 --mem-per-cpu=2G
# Runs a regsure command on a Dask cluster inside one SLURM job, with mutual TLS authentication:
#   sbatch slurm_job.sh group cohort.csv -o atlas
# Submit it from a directory that all nodes share, with an environment that has RegSure and its extra `dask`.
set -euo pipefail
private_directory=$(mktemp -d "$PWD/dask.XXXXXX")  # Only this user can read it.

stop_cluster() {
  for process_id in $(jobs -p | tac); do  # The workers first: without their scheduler, they stop slowly.
    kill "$process_id" && wait "$process_id" || true
  done
  rm -rf "$private_directory"
}
trap stop_cluster EXIT

# One self-signed certificate for this job. Only a process that holds its key can connect.
certificate=$private_directory/certificate.pem
key=$private_directory/key.pem
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=regsure -keyout "$key" -out "$certificate" 2> /dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE=$certificate
for role in SCHEDULER WORKER CLIENT; do
  export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$certificate" "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$key"
done

# Dask closes connections without a TLS alert. The resulting error can break the process's other connections (CPython
# issue 148594), so OpenSSL is told to ignore it. That is safe, because Dask's messages state their length.
export OPENSSL_CONF=$private_directory/openssl.cnf
printf '%s\n' 'openssl_conf = main' '[main]' 'ssl_conf = ssl' '[ssl]' 'system_default = defaults' '[defaults]' \
  'Options = IgnoreUnexpectedEOF' > "$OPENSSL_CONF"

# Dask's HTTP status pages have no authentication, so they get no routes and listen on loopback only.
export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES=[] DASK_DISTRIBUTED__WORKER__HTTP__ROUTES=[]
scheduler_file=$private_directory/scheduler.json
options=(--protocol tls --scheduler-file "$scheduler_file" --no-dashboard --dashboard-address 127.0.0.1:0)
dask scheduler "${options[@]}" --host "$(hostname)" --port 0 &
scheduler_process=$!
until [ -s "$scheduler_file" ]; do
  kill -0 "$scheduler_process"
  sleep 0.2
done
srun dask worker "${options[@]}" --nthreads 1 &
regsure "$@" --scheduler "$scheduler_file"
