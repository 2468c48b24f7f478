#!/usr/bin/env bash
# Usage: run-rayjob.sh MANIFEST
# Run a RayJob to completion, and exit 0 only if it succeeded. First wait for a running RayJob of the same name, which
# exists if this script's previous pod was evicted. A failed RayJob is retried and resumes, unless it timed out or
# exited with status 2 (usage error) or 3 (alert). This script exits with status 2 or 3 in those two cases.
set -euo pipefail

manifest=$1
max_failed_polls=20
max_attempts=3
fields='{.kind}/{.status.jobDeploymentStatus}/{.status.jobStatus}/{.status.reason}'
fields+='/{.metadata.labels.alert}/{.status.message}'

# Print the RayJob's terminal state, or nothing if the RayJob does not exist.
wait_for_end() {
    local state failed_polls=0
    while true; do
        if state=$(kubectl get --filename "$manifest" --ignore-not-found --output "jsonpath=$fields"); then
            failed_polls=0
            case $state in
                # Do not wait for the submitter: if it keeps running, KubeRay overwrites the failure message.
                "" | RayJob/Complete/* | RayJob/Failed/* | RayJob/ValidationFailed/* | RayJob/Running/FAILED/*)
                    # The remaining lines of the message are the tail of the job's log.
                    echo "${state%%$'\n'*}"
                    return
                    ;;
            esac
        elif ((++failed_polls == max_failed_polls)); then
            return 1
        fi
        sleep 30
    done
}

# A RayJob reports the exit status only inside Ray's message.
exited_with() {
    [[ $state == *"failed with exit code $1"[,.]* ]]
}

# The label marks the alert as reported for later pods. Without it, the RayJob would block every later scan.
pass_alert_on() {
    kubectl label --filename "$manifest" --overwrite alert=passed-on ||
        kubectl delete --filename "$manifest" --ignore-not-found || true
    exit 3
}

state=$(wait_for_end)
if exited_with 3 && [[ $state != */passed-on/* ]]; then
    echo "The last scan ended as $state"
    pass_alert_on
fi
for ((attempt = 1; attempt <= max_attempts; attempt++)); do
    # Foreground deletion returns once the RayJob's cluster and pods are gone too.
    kubectl delete --filename "$manifest" --ignore-not-found --cascade=foreground
    kubectl create --filename "$manifest"
    state=$(wait_for_end)
    echo "Ended as ${state:-deleted}"
    exited_with 2 && exit 2
    exited_with 3 && pass_alert_on
    case $state in
        RayJob/Complete/SUCCEEDED/*) exit 0 ;; # a manually stopped job is also Complete
        RayJob/Failed/*/DeadlineExceeded/*) exit 1 ;;
        RayJob/Failed/* | RayJob/Running/FAILED/*) ;;
        *) exit 1 ;;
    esac
done
exit 1
