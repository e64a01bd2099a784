# shellcheck shell=bash
# Installation and build steps for deploy/demo and the scripts in tests/. Source it from the root of
# the checkout.

# meson uses ccache where it is installed, and its direct mode does not track files that #embed reads.
export CCACHE_NODIRECT=1

run_as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# install_packages LIST...: installs what is missing of the Debian packages in these files.
install_packages() {
    local package missing=()
    if ! command -v apt-get >/dev/null; then
        echo "apt-get was not found. Assuming that these packages are installed: $(list_package_names "$@" | xargs)"
        return
    fi
    for package in $(list_package_names "$@"); do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    echo "Installing with apt: ${missing[*]}"
    (
        # Otherwise Debian creates a Postgres cluster, starts it, and starts it again at each boot.
        no_cluster=/etc/postgresql-common/createcluster.d/walpost.conf
        trap 'run_as_root rm -f "$no_cluster"' EXIT
        run_as_root mkdir -p "${no_cluster%/*}"
        run_as_root tee "$no_cluster" >/dev/null <<<'create_main_cluster = false'
        run_as_root apt-get -qq update
        run_as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install \
            --no-install-recommends "${missing[@]}" >/dev/null
    )
}

list_package_names() {
    sed 's/#.*//' "$@" | tr -s '[:space:]' '\n' | sort -u
}

# require_version NAME MINIMUM COMMAND...: exits unless the first version number that COMMAND prints
# is at least MINIMUM.
require_version() {
    local name=$1 minimum=$2 output version=''
    shift 2
    if output=$("$@" 2>/dev/null) && [[ $output =~ [0-9]+(\.[0-9]+)* ]]; then
        version=${BASH_REMATCH[0]}
        printf '%s\n' "$minimum" "$version" | sort --check=quiet --version-sort && return
    fi
    echo "$name $minimum or newer is required, but \"$*\" reports ${version:-no version}." \
        "Install it and put it on PATH." >&2
    exit 69
}

# activate_venv GROUP: installs a dependency group of pyproject.toml into .venv, and puts that first
# on PATH.
activate_venv() {
    local version venv=$PWD/.venv
    version=$(<.python-version)
    if [[ $("$venv/bin/python" --version 2>/dev/null) != "Python $version".* ]]; then
        require_version Python "$version" "python$version" --version
        echo "Creating a virtual environment in .venv"
        "python$version" -m venv --clear "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --group "$1"
    export PATH=$venv/bin:$PATH
}

# prepare_stack GROUP [LIST...]: installs what builds walpost and starts the servers, with this
# Python dependency group and the Debian packages in these files.
prepare_stack() {
    local group=$1
    shift
    require_version Java 25 java --version
    require_version Maven 3.10 mvn --batch-mode --version
    install_packages deploy/build-packages.txt tests/packages/stack.txt "$@"
    activate_venv "$group"
    export PYTHONPATH=$PWD/tests
}

# Runs a command, and prints its output only if it fails.
run_quietly() {
    local output
    output=$("$@" 2>&1) && return
    echo "$output" >&2
    return 1
}

# configure_build DIRECTORY [MESON OPTION...]
configure_build() {
    run_quietly meson setup --reconfigure "$@"
}

# build DIRECTORY [MESON OPTION...]
build() {
    echo "Building in $1"
    configure_build "$@" && run_quietly ninja -C "$1"
}

# build_release [MESON OPTION...]: makes the release build, unless TEST_WALPOST_RELEASE names a binary.
# shellcheck disable=SC2120
build_release() {
    [[ ${TEST_WALPOST_RELEASE-} ]] || build build-release "$@"
}
