// Judges an export, and proofs made from it, with Go's own sumdb/note and sumdb/tlog.
// It reads one job as JSON and prints the number of proofs that it accepted.
package main

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type job struct {
	Directory string
	Vkey      string
	Proofs    []struct {
		Index       int64
		Inclusion   tlog.RecordProof // of entry Index
		Consistency tlog.TreeProof   // from the first Index+1 entries
	}
}

// export serves tiles to Go, whose paths also hold the tile height.
type export string

func (export) Height() int                     { return 8 }
func (export) SaveTiles([]tlog.Tile, [][]byte) {}
func (directory export) read(name string) []byte {
	return must(os.ReadFile(filepath.Join(string(directory), name)))
}

func (directory export) ReadTiles(tiles []tlog.Tile) (data [][]byte, err error) {
	paths := strings.NewReplacer("tile/8/data/", "tile/entries/", "tile/8/", "tile/")
	for _, tile := range tiles {
		data = append(data, directory.read(paths.Replace(tile.Path())))
	}
	return data, nil
}

func (directory export) entries(size int64) (entries [][]byte) {
	for _, tile := range tlog.NewTiles(8, 0, size) {
		if tile.L != 0 || (tile.W < 256 && tile.N*256+int64(tile.W) != size) {
			continue
		}
		tile.L = -1
		for bundle := must(directory.ReadTiles([]tlog.Tile{tile}))[0]; len(bundle) > 0; {
			end := 2 + int(binary.BigEndian.Uint16(bundle))
			entries, bundle = append(entries, bundle[2:end]), bundle[end:]
		}
	}
	return entries
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	var work job
	check(json.NewDecoder(os.Stdin).Decode(&work))
	directory := export(work.Directory)

	verifiers := note.VerifierList(must(note.NewVerifier(work.Vkey)))
	lines := strings.Split(must(note.Open(directory.read("checkpoint"), verifiers)).Text, "\n")
	tree := tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64))}
	copy(tree.Hash[:], must(base64.StdEncoding.DecodeString(lines[2])))

	// Go's reader checks each tile that it reads against the signed root.
	tiles := tlog.TileHashReader(tree, directory)
	entries := directory.entries(tree.N)
	if int64(len(entries)) != tree.N {
		log.Fatal("the bundles hold another number of entries")
	}
	var indexes []int64
	for index := range entries {
		indexes = append(indexes, tlog.StoredHashIndex(0, int64(index)))
	}
	for index, leaf := range must(tiles.ReadHashes(indexes)) {
		if hash := tlog.RecordHash(entries[index]); !bytes.Equal(hash[:], leaf[:]) {
			log.Fatalf("entry %d is not in the tree", index)
		}
	}
	for _, proof := range work.Proofs {
		leaf, old := tlog.RecordHash(entries[proof.Index]), proof.Index+1
		check(tlog.CheckRecord(proof.Inclusion, tree.N, tree.Hash, proof.Index, leaf))
		check(tlog.CheckTree(proof.Consistency, tree.N, tree.Hash, old, must(tlog.TreeHash(old, tiles))))
	}
	fmt.Println(len(work.Proofs))
}
