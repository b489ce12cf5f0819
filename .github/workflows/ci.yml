name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # As root on Debian, .ci/run installs its own servers and browser.
    container:
      image: rust:1.95-bookworm
      # The tests kill processes and wait for them to be gone, so orphans must be reaped. Shards meet in /dev/shm.
      options: --init --shm-size 4g
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what .ci/run does not
        run: |
          # The checkout belongs to the runner's user, and the build asks git for its commit.
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          apt-get update
          apt-get install -y --no-install-recommends python3-venv
      - run: .ci/run

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      - name: Build the images
        run: |
          docker build -f deploy/Dockerfile --target cpu --build-arg "COMMIT=$GITHUB_SHA" -t "shardfleet:$VERSION" .
          docker build -f deploy/Dockerfile --target cuda --build-arg "COMMIT=$GITHUB_SHA" -t "shardfleet:$VERSION-cuda" .
      - name: Check that they run, and are the version that the tag says
        run: |
          for image in "shardfleet:$VERSION" "shardfleet:$VERSION-cuda"; do
              found=$(docker run --rm "$image" --version)
              if [[ $found != "shardfleet $VERSION "* ]]; then
                  echo "::error::$image holds $found: set the version in Cargo.toml, and tag again"
                  exit 1
              fi
          done
      # The image's binary needs an older glibc than one built on the runner would.
      - name: Pack the archive and the CPU image
        run: |
          docker cp "$(docker create "shardfleet:$VERSION"):/usr/local/bin/shardfleet" "$RUNNER_TEMP/shardfleet"
          deploy/package --binary "$RUNNER_TEMP/shardfleet"
          docker save --output "dist/shardfleet-$VERSION-image.tar" "shardfleet:$VERSION"
      - uses: actions/upload-artifact@v4
        with:
          name: shardfleet-${{ env.VERSION }}
          path: dist/
          if-no-files-found: error
