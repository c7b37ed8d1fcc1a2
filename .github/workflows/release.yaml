# A tag vX.Y.Z publishes static binaries, two images for amd64 and arm64, and the chart.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  binary:
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { arch: arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
      TARGET: ${{ matrix.target }}
      RUSTFLAGS: -C target-feature=+crt-static -C link-arg=-Wl,-z,pack-relative-relocs
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo test --locked --target "$TARGET"
      - run: cargo build --release --locked --bin unmoor --target "$TARGET"
      - name: Check that the binary is static, and is the tagged version
        run: |
          cp "target/$TARGET/release/unmoor" "unmoor-linux-$ARCH"
          file "unmoor-linux-$ARCH" | grep -E 'statically linked|static-pie linked'
          test "$("./unmoor-linux-$ARCH" --version)" = "unmoor ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: unmoor-linux-${{ matrix.arch }}
          if-no-files-found: error

  dependencies:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: cargo install --locked cargo-deny --version 0.19.0
      - run: cargo deny --locked check

  publish:
    needs: [binary, dependencies]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: assets
          merge-multiple: true
      - name: Name the image
        run: |
          echo "IMAGE=${REGISTRY:?set the repository variable REGISTRY}/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      - name: Build the images
        run: |
          # The controller's image runs apt for each architecture.
          sudo apt-get update
          sudo apt-get install --yes qemu-user-static
          for arch in amd64 arm64; do
            install -D "assets/unmoor-linux-$arch" dist/unmoor
            buildah build --platform "linux/$arch" --build-arg BINARY=prebuilt \
              --manifest "$IMAGE:$VERSION" .
            buildah build --platform "linux/$arch" --build-arg BINARY=prebuilt --target controller \
              --manifest "$IMAGE-controller:$VERSION" .
          done
      - name: Push the images
        env:
          USERNAME: ${{ vars.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          buildah login --username "$USERNAME" --password-stdin "$REGISTRY" <<<"$PASSWORD"
          for image in "$IMAGE" "$IMAGE-controller"; do
            buildah manifest push --all "$image:$VERSION" "docker://$image:$VERSION"
          done
      - name: Package the chart, with that image as its default
        run: |
          sed -i "s|repository: localhost/unmoor|repository: $IMAGE|" daemonset/chart/values.yaml
          helm package daemonset/chart --destination assets
          test -f "assets/unmoor-$VERSION.tgz"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd assets && sha256sum unmoor-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes assets/*
