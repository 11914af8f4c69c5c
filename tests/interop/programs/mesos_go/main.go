// A framework on mesos-go that speaks protobuf and, like that library's examples, lacks MULTI_ROLE.
//
//	mesos-go MASTER PRINCIPAL TOKEN
//
// It prints the states that it saw of each task, as JSON. With no arguments it is its own executor.
package main

import (
	"log"
	"os"
)

func main() {
	if len(os.Args) == 1 {
		execute()
	} else {
		schedule(os.Args[1], os.Args[2], os.Args[3])
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
