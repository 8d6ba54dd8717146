# A tag such as v0.1.0 publishes the image and the chart to this repository's GitHub packages,
# and the binaries and a plain manifest to a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  binaries:
    strategy:
      matrix:
        include:
          - {os: linux, arch: amd64, runner: ubuntu-24.04}
          - {os: linux, arch: arm64, runner: ubuntu-24.04-arm}
          - {os: darwin, arch: arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    env:
      PLATFORM: ${{ matrix.os }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - if: matrix.os == 'linux'
        run: |
          make rootfs
          tar -cf "rootfs-$PLATFORM.tar" -C target/rootfs .
          cp target/rootfs/timebox .
      - if: matrix.os != 'linux'
        run: cargo build --release --locked && cp target/release/timebox .
      - name: Pack it, once the tag proves to be its version
        run: |
          test "$(./timebox --version)" = "timebox ${GITHUB_REF_NAME#v}"
          ln -s timebox kubectl-timebox
          tar -czf "timebox-$PLATFORM.tar.gz" timebox kubectl-timebox LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ env.PLATFORM }}
          path: "*-${{ env.PLATFORM }}.tar*"

  publish:
    needs: [ci, binaries]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Log in
        run: |
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          buildah login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - name: Image
        run: |
          for arch in amd64 arm64; do
            mkdir -p "target/$arch"
            tar -xpf "dist/rootfs-linux-$arch.tar" -C "target/$arch"
            buildah build --platform "linux/$arch" --build-context "rootfs=target/$arch" --manifest release .
          done
          buildah manifest push --all release "docker://$IMAGE:$VERSION"
      - name: Chart and manifest
        run: |
          sed -i "s|localhost/timebox|$IMAGE|" charts/timebox/values.yaml charts/plain/operator.yaml
          sed -i "s|runbookUrl: |&$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/|" charts/timebox/values.yaml
          helm package charts/timebox --destination dist
          helm push "dist/timebox-$VERSION.tgz" "oci://$IMAGE/charts"
          kubectl kustomize . >dist/timebox.yaml
      - name: Release
        working-directory: dist
        run: |
          sha256sum timebox* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes timebox* SHA256SUMS
