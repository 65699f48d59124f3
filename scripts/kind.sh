#!/bin/sh
# Builds the images, installs Baton and the example on a kind cluster named baton, and runs the end-to-end test.
# The cluster has a kubeconfig of its own, so yours is neither read nor changed.
set -eu
cd "$(dirname "$0")/.."

cluster=baton
export KUBECONFIG="$PWD/.tools/kind.kubeconfig"

missing=
for tool in docker git kind kubectl helm; do
  command -v "$tool" >/dev/null || missing="$missing $tool"
done
if [ -n "$missing" ]; then
  echo "make kind needs these on PATH:$missing" >&2
  exit 1
fi
if ! docker info >/dev/null 2>&1; then
  echo "make kind needs a running Docker that this user may use: \`docker info\` failed" >&2
  exit 1
fi

mkdir -p .tools
if kind get clusters | grep -qx "$cluster"; then
  kind export kubeconfig --name "$cluster"
else
  kind create cluster --name "$cluster" --wait 2m
fi

# Prints the tag, which comes from the image's content so that a second run replaces the pods that changed.
build_and_load() {
  docker build --target "$1" --tag "localhost/baton:$1" . >&2 || return
  id=$(docker image inspect --format '{{.Id}}' "localhost/baton:$1") || return
  tag=$1-$(echo "${id#sha256:}" | cut -c 1-12)
  docker tag "localhost/baton:$1" "localhost/baton:$tag" || return
  kind load docker-image --name "$cluster" "localhost/baton:$tag" >&2 || return
  echo "$tag"
}
base_tag=$(build_and_load base)
cpu_tag=$(build_and_load cpu)

helm upgrade --install baton charts/baton --namespace baton-system --create-namespace --wait --timeout 5m \
  --set-string "image.tag=$base_tag,workerImage.tag=$cpu_tag"
kubectl apply -f examples/kind.yaml
if ! kubectl wait bpool/smollm --for condition=Ready --timeout 10m; then
  kubectl get bpool --output wide >&2
  exit 1
fi

# One test upgrades the chart from one name of this image to another.
kind load docker-image --name "$cluster" localhost/baton:cpu
# Another upgrades from the previous release.
git archive --output .tools/previous.tar "$(cat scripts/previous-release)"
docker build --target cpu --tag localhost/baton:previous - <.tools/previous.tar
kind load docker-image --name "$cluster" localhost/baton:previous
E2E_IMAGE=localhost/baton:$cpu_tag E2E_NEXT_IMAGE=localhost/baton:cpu E2E_PREVIOUS_IMAGE=localhost/baton:previous make e2e

cat <<END

The example is still running. To call it on port 8000:
  kubectl --kubeconfig '$KUBECONFIG' port-forward service/smollm-router 8000
To remove the cluster:
  kind delete cluster --name $cluster --kubeconfig '$KUBECONFIG'
END
