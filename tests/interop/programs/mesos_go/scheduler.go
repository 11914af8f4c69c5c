package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"github.com/gogo/protobuf/proto"
	mesos "github.com/mesos/mesos-go/api/v1/lib"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpmaster"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpsched"
	"github.com/mesos/mesos-go/api/v1/lib/master"
	mastercalls "github.com/mesos/mesos-go/api/v1/lib/master/calls"
	"github.com/mesos/mesos-go/api/v1/lib/resources"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler/calls"
)

var share = mesos.Resources{resources.NewCPUs(0.5).Resource, resources.NewMemory(128).Resource}

func schedule(address, principal, token string) {
	client := func(path string) *httpcli.Client {
		credential := httpcli.Do(httpcli.With(httpcli.BasicAuth(principal, token)))
		return httpcli.New(httpcli.Endpoint("http://"+address+path), credential)
	}
	caller := httpsched.NewCaller(client("/api/v1/scheduler"))
	stream, err := caller.Call(context.Background(), calls.Subscribe(&mesos.FrameworkInfo{
		Name: "mesos-go",
		Role: proto.String("eng"),
		Capabilities: []mesos.FrameworkInfo_Capability{
			{Type: mesos.FrameworkInfo_Capability_PARTITION_AWARE},
		},
	}))
	check(err)

	var id string
	send := func(call *scheduler.Call) {
		check(calls.CallNoData(context.Background(), caller, call.With(calls.Framework(id))))
	}
	seen := map[string][]string{}
	for launched, ended := false, 0; ended < 4; {
		var event scheduler.Event
		check(stream.Decode(&event))
		switch event.GetType() {
		case scheduler.Event_SUBSCRIBED:
			id = event.Subscribed.FrameworkID.Value
		case scheduler.Event_OFFERS:
			if offer := event.Offers.Offers[0]; !launched {
				launched = true
				send(calls.Accept(launches(offer).WithOffers(offer.ID)))
				stranger := map[string]string{"stranger": offer.AgentID.Value}
				send(calls.Reconcile(calls.ReconcileTasks(stranger)))
			}
		case scheduler.Event_UPDATE:
			status := event.Update.Status
			task, state := status.TaskID.Value, status.GetState()
			seen[task] = append(seen[task], state.String())
			if len(status.UUID) > 0 {
				send(calls.Acknowledge(status.AgentID.Value, task, status.UUID))
			}
			if state != mesos.TASK_STARTING && state != mesos.TASK_RUNNING {
				ended++
			}
		}
	}
	seen["listed"] = completedTasks(client("/api/v1"))
	send(&scheduler.Call{Type: scheduler.Call_TEARDOWN})
	check(json.NewEncoder(os.Stdout).Encode(seen))
}

// launches are a command, a task of a custom executor, and a group.
func launches(offer mesos.Offer) calls.OfferOperations {
	// Later versions of the library compare this too, and then find nothing in such an offer.
	if offer.Resources[0].AllocationInfo != nil {
		log.Fatal("the offer has allocation_info")
	}
	if !resources.ContainsAll(resources.Flatten(offer.Resources), share) {
		log.Fatalf("the library finds no %v in %v", share, offer.Resources)
	}
	task := func(name string, executor *mesos.ExecutorInfo) mesos.TaskInfo {
		info := mesos.TaskInfo{
			Name:      name,
			TaskID:    mesos.TaskID{Value: name},
			AgentID:   offer.AgentID,
			Resources: resources.Find(share, offer.Resources...),
			Executor:  executor,
		}
		if executor.GetCommand() == nil {
			info.Command = &mesos.CommandInfo{Value: proto.String("true")}
			info.Container = &mesos.ContainerInfo{
				Type:         mesos.ContainerInfo_MESOS.Enum(),
				LinuxInfo:    &mesos.LinuxInfo{},
				NetworkInfos: []mesos.NetworkInfo{{}},
			}
		}
		return info
	}
	self, err := os.Executable()
	check(err)
	custom := mesos.ExecutorInfo{
		ExecutorID: mesos.ExecutorID{Value: "own"},
		Command:    &mesos.CommandInfo{Value: &self, Shell: proto.Bool(false)},
		Resources:  share,
	}
	pod := mesos.ExecutorInfo{
		Type:       mesos.ExecutorInfo_DEFAULT,
		ExecutorID: mesos.ExecutorID{Value: "pod"},
		Resources:  share,
	}
	return calls.OfferOperations{
		calls.OpLaunch(task("command", nil), task("custom", &custom)),
		calls.OpLaunchGroup(pod, task("grouped", &pod)),
	}
}

func completedTasks(client *httpcli.Client) (names []string) {
	question := mastercalls.NonStreaming(mastercalls.GetState())
	answer, err := httpmaster.NewSender(client.Send).Send(context.Background(), question)
	check(err)
	defer answer.Close()
	var response master.Response
	check(answer.Decode(&response))
	for _, task := range response.GetState.GetTasks.CompletedTasks {
		names = append(names, task.Name)
	}
	return names
}
