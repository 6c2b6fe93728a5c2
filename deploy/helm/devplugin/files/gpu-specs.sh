# Waits for the GPU Operator's toolkit, then has nvidia-ctk write the GPUs' CDI specs.
# It runs in the host's root. Arguments: the toolkit's folder, and the CDI folder.
set -eu
trap 'exit 143' TERM
PATH=$1:$PATH
folder=$2
vendor=k8s.device-plugin.nvidia.com
validations=/run/nvidia/validations

until [ -f $validations/toolkit-ready ] && [ -f $validations/driver-ready ]; do
    echo "Waiting for toolkit-ready and driver-ready in $validations"
    sleep 2
done
. $validations/driver-ready
: "${NVIDIA_DEV_ROOT:=$NVIDIA_DRIVER_ROOT}"

if ! command -v nvidia-ctk || ! hook=$(command -v nvidia-cdi-hook); then
    echo "The host has no nvidia-ctk or nvidia-cdi-hook in $PATH; set gpuOperator.toolkitDir" >&2
    exit 1
fi

# Into the files that NVIDIA's plugin uses: a runtime refuses a name that two files define.
generate() { # CLASS FLAG...
    class=$1
    shift
    nvidia-ctk cdi generate --vendor=$vendor --class="$class" "$@" \
        --driver-root="$NVIDIA_DRIVER_ROOT" --dev-root="$NVIDIA_DEV_ROOT" \
        --nvidia-cdi-hook-path="$hook" --format=json --output="$folder/$vendor-$class.json"
}

# Whatever the config says, so that an edit needs no new pod. A spec alone gives nobody anything.
optional() { # CLASS MODE NODE
    if [ -e "$NVIDIA_DEV_ROOT/dev/$3" ]; then
        generate "$1" --mode="$2" || echo "Could not generate $vendor/$1" >&2
    else
        rm -f "$folder/$vendor-$1.json" # an earlier driver's would keep containers from starting
    fi
}

generate gpu --mode=nvml --device-name-strategy=uuid --device-name-strategy=index
optional gds gds nvidia-fs0
optional gdrcopy gdrcopy gdrdrv
optional imex-channel imex nvidia-caps-imex-channels/channel0
optional mofed mofed infiniband/rdma_cm # only pods that NVIDIA's plugin admitted have this name
