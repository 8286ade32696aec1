package main

import (
	"io"
	"log"
	"net/http"
	"os"
	"strings"
)

func main() {
	reply, err := http.Post(os.Args[1]+"/v1/chat/completions", "application/json", strings.NewReader(os.Args[2]))
	if err != nil {
		log.Fatal(err)
	}
	if _, err := io.Copy(os.Stdout, reply.Body); err != nil {
		log.Fatal(err)
	}
}
